"""The folder that the command puts on its children's PYTHONPATH. It imports nothing of ours."""
