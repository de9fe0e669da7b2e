"""What every part needs: devices, warnings and the checks of arguments."""
