"""From texts and chats to token ids with a loss mask."""
