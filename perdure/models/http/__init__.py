"""What the providers' adapters share: their SDKs, HTTP, and errors."""
