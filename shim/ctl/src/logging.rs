//! Logging of the errors that a command carries on after. `GPUSHIM_LOG=debug` shows them.

use std::fmt::Display;

pub trait OkOrLog<T> {
    /// Like `Result::ok`, but logs the error as "cannot `action`: error".
    fn ok_or_log(self, action: impl Display) -> Option<T>;
}

impl<T, E: Display> OkOrLog<T> for Result<T, E> {
    fn ok_or_log(self, action: impl Display) -> Option<T> {
        self.inspect_err(|error| tracing::debug!("cannot {action}: {error:#}")).ok()
    }
}
