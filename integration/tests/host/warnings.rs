//! Warnings reach the person who started the container.
