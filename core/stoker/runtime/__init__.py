"""What every Stoker process needs: tasks, logging, settings, files and Redis."""
