"""The problem descriptor, device interface, plan cache and headers that all devices share."""
