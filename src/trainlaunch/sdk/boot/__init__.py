"""The bundle's first programs. They run in a stock image, before trainlaunch can be imported.

``attach`` cannot set the container's entry point, because a tuning job has no field for one. So it
sends the package's source, the *bundle*, in a channel, and sets two variables that start it:

- ``BASH_ENV`` makes bash read ``platforms/hook.sh`` first. If that bash is SDK 3's entry point, the
  hook replaces it with the bundle. If it is the image's own, the hook makes it pass signals on.
- ``PYTHONPATH`` makes Python load ``on_startup.py`` as its ``sitecustomize``. If that Python is
  about to run AWS's ``train``, it is replaced with the bundle, whose program is ``start.py``.

They must be able to say that the image's Python is too old, so their syntax is that of Python 3.6.
"""
