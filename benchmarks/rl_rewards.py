"""A reward for random models. Its own file, since the command imports it in another process."""


def arbitrary(completion_ids: list[list[int]], **_: object) -> list[float]:
    """It differs within every group, so no set-up may skip a reply."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
