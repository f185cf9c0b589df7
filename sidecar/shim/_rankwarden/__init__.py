"""The shim: the part of rankwarden that runs inside the job's Python processes.

Nothing in it may raise into the job. It runs on Python 3.8 and later, and imports little until
PyTorch is in use, because every Python process of the job runs it.
"""
