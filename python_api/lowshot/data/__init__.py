"""Features and labels in memory: rows by class, splits and episodes. Nothing here touches a file."""
