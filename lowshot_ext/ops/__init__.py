"""A folder for each op. `lowshot_ext` exports their public names."""
