"""`stoker doctor`: check a deployment, and name the fix."""
