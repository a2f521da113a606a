"""One module per file format. Each turns that format's episode ends and final observations into slots."""
