"""What a swap did, what it leaves, and `verify=`."""
