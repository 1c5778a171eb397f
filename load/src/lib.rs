//! Loads into native tables from streams, files and Kafka.
