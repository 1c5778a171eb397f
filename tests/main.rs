//! The tests that link the whole engine. Those that need servers and other software are in `e2e/`.

mod accelerate;
mod advisor;
mod corpus;
mod corpus_hudi;
mod delta_writer;
mod harness;
mod indexes;
mod large_inputs;
mod partition_times;
mod plan_cache;
mod random_plans;
mod random_queries;
mod random_refresh;
mod random_rewrites;
mod random_views;
mod random_writes;
mod refresh;
mod refresh_triggers;
mod rewrite_cases;
mod rewrite_limits;
mod rollups;
mod slt;
mod stored_format;
mod table_model;
mod write_faults;
mod writes;
