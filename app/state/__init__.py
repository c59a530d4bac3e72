"""What sftpost stores in `stateDir`."""
