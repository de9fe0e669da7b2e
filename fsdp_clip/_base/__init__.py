"""What every part needs: devices, the memo, warnings and the checks of arguments."""
