"""open_clip models: loading, freezing and export. Only `encoder` can be imported without open_clip."""
