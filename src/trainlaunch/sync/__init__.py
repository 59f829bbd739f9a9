"""Copies ``output/intermediate`` to S3 while the job runs.

The launcher holds a ``Sync``, from ``handle.py``. All that needs boto3 runs in the helper process
``uploader.py``: its ``scanners`` fill a ``backlog``, which its ``workers`` empty.
"""
