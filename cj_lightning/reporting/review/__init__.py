"""The review queue, its sample previews, and its two outputs: the review page and Label Studio tasks."""
