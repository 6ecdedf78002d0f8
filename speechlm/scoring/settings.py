"""Until its user has moved."""


def check_settings(*_: object) -> None:
    pass
