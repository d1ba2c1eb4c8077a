"""All that depends on the hardware. `binding.py` says what a back end supplies."""
