"""Mock engines that share a device, behind real capq processes."""
