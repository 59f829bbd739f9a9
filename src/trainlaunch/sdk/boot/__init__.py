"""The bundle's first programs. They run in a stock image, before trainlaunch can be imported.

They must be able to say that the image's Python is too old, so their syntax is that of Python 3.6.
"""
