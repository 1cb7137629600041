"""From raw records to texts, chats and preferences."""
