"""Device code, its launchers and their tile tables. Nothing here knows about autograd or nn."""
