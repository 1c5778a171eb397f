//! Native tables: their definitions, and transactions that change their rows.
