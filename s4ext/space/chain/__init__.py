"""The enumerator for layouts in which a step's cost depends on earlier choices."""
