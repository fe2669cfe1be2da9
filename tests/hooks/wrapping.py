def before(owner, name, action):
    """Call `action` with the same arguments before each call of the method."""
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapped)
