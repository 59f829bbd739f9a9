"""Keeps the script's checkpoints usable through failures and restarts.

``writes.py`` lets a save finish before its process is killed. ``sharing.py`` gives every host the
same files before a restart, by the plan of ``merge.py`` and over ``transport.py``. ``repair.py``
sets half a checkpoint aside. What is whole is in ``inject/layouts.py``, because autosave asks too.
"""
