"""Lets an app try something out, and report the outcome in a form that JSON can hold."""

import inspect


def kinds(error):
    """The public classes that an `except` clause could catch it by."""
    private = "hotdesk.base", "hotdesk.worker"
    public = (cls for cls in type(error).__mro__ if not cls.__module__.startswith(private))
    names = {cls.__name__.partition("(")[0] for cls in public}
    return {"raised": sorted(names - {"object", "BaseException", "Exception"})}


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return kinds(error)


async def outcome(function, *args):
    try:
        result = function(*args)
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        return kinds(error)
