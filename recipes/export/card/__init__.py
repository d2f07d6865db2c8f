"""An export's model card. It shows only what is listed as safe to publish, and needs only a checkpoint's manifest."""
