"""Whether what a class says of its methods is still true in a subclass."""


def still_holds(owner: object, claim: str, *methods: str) -> bool:
    """Whether none of `methods` is overridden below the class that defines `claim`.

    It is Python's own rule for `__hash__`, which a subclass loses by overriding `__eq__` unless it names both.
    """
    for namespace in (vars(owner), *map(vars, type(owner).__mro__)):
        if claim in namespace:
            return True
        if any(method in namespace for method in methods):
            return False
    return False
