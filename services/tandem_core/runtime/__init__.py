"""What every tier's process needs: flags, health, queue limits, deadlines and a folder."""
