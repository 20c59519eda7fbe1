//! Runs the checks under libFuzzer. `tests/e2e/parsers.rs` runs the same ones on seeded input.

#![allow(dead_code, reason = "the borrowed files have more than their parsers")]

pub mod checks;

// These files need little of their crates, which would take minutes to build.
#[path = "../../../dataplane/runtime/src/address.rs"]
mod address;
#[path = "../../../services/client/src/hostlist.rs"]
mod hostlist;
#[path = "../../../services/client/src/spelling.rs"]
mod spelling;

use std::{env, fs, path::Path};

use self::address::Address;

/// Declares a fuzz target for one of the constants in [`checks`].
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::write_seeds(&$crate::checks::$name),
            |input: &[u8]| ($crate::checks::$name.check)(input)
        );
    };
}

/// Seeds are made afresh for each run, so that they follow the encoders.
pub fn write_seeds(target: &checks::Target) {
    let Some(corpus) = env::var_os("WEFT_FUZZ_CORPUS") else { return };
    for (index, seed) in (target.seeds)().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed)
            .expect("the corpus takes a file");
    }
}
