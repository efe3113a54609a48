"""The pages. Each is a function from the stored runs and a URL to components."""
