"""The functions inside `torch.compile`: tracing a call, and the operators that stand for it."""
