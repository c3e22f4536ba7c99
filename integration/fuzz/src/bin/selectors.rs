//! Fuzzes the values of a request.

#![no_main]

use gpushim_config::{Gpus, Net, Peers, Rdma};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (text.parse::<Peers>(), text.parse::<Rdma>(), text.parse::<Net>());
    if let Ok(Gpus::List(selectors)) = text.parse() {
        for selector in selectors {
            assert_eq!(selector.to_string().parse().ok(), Some(selector));
        }
    }
});
