"""An override is never passed over for a shortcut that was written before it."""


def depth(kind: type, *names: str) -> int:
    """How far up the class's ancestry the nearest of these members is defined."""
    owners = (at for at, each in enumerate(kind.__mro__) if vars(each).keys() & set(names))
    return next(owners, len(kind.__mro__))


def reset_shortcuts(kind: type, base: type, **sources: tuple[str, ...]) -> None:
    """Give a member its default back if a source of it is newer, as `__eq__` does `__hash__`."""
    outdated = [name for name, own in sources.items() if depth(kind, *own) < depth(kind, name)]
    for name in outdated:
        setattr(kind, name, getattr(base, name, None))


def overrides(value: object, base: type, name: str) -> bool:
    return getattr(getattr(value, name), "__func__", None) is not getattr(base, name)
