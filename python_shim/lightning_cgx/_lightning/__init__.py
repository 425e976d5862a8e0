"""Adapters that the three flavours of Lightning share. None of them imports a flavour."""
