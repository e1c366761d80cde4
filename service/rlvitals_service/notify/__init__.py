"""Getting notifications to receivers, through a durable outbox."""
