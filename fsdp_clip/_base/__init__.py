"""What every part needs: devices, passes over lists, warnings and the checks of arguments."""
