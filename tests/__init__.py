"""Each folder is named after what it tests. What two folders need is in testbed/."""
