"""Every private name of torch that we use, in a file for each owner, with no logic of ours.

tests/torch_names checks each of them, so that a change in torch fails there first.
"""
