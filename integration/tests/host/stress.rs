//! A seeded mix of starts, execs, stops and faults.
