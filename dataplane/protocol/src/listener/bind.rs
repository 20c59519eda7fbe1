use crate::Transport;

/// Each conflict rules out one more port, so the attempts run out only if nearly every port is
/// taken.
const MAX_ATTEMPTS: usize = 64;

/// What [`bind_all`] needs to know about a failed bind.
pub trait BindFailure {
    /// The transport has no device for the address.
    fn is_no_device(&self) -> bool;
    /// Something else has the port.
    fn is_port_in_use(&self) -> bool;
}

/// One port, bound on at least one transport.
#[derive(Debug)]
pub struct Bound<B, E> {
    pub port: u16,
    /// For each transport, its binding or why it was skipped.
    pub bindings: Vec<(Transport, Result<B, E>)>,
}

/// Binds one port on every transport that has a device, or on none.
///
/// `bind` returns the binding and its port; dropping a binding releases it. With port 0 the first
/// transport picks and the others follow. `None` means that no transport was given.
pub fn bind_all<B, E: BindFailure>(
    transports: &[Transport],
    port: u16,
    mut bind: impl FnMut(Transport, u16) -> Result<(B, u16), E>,
) -> Option<Result<Bound<B, E>, E>> {
    // Conflicting bindings are kept until the end, so that the first transport cannot pick the same
    // port again.
    let mut conflicts = Vec::new();
    'attempt: loop {
        let mut bound = Bound { port, bindings: Vec::new() };
        for &transport in transports {
            match bind(transport, bound.port) {
                Ok((binding, port)) => {
                    bound.port = port;
                    bound.bindings.push((transport, Ok(binding)));
                }
                Err(error) if error.is_no_device() => bound.bindings.push((transport, Err(error))),
                Err(error)
                    if error.is_port_in_use()
                        && bound.port != port
                        && conflicts.len() < MAX_ATTEMPTS =>
                {
                    conflicts.push(bound);
                    continue 'attempt;
                }
                Err(error) => return Some(Err(error)),
            }
        }
        if bound.bindings.iter().any(|(_, binding)| binding.is_ok()) {
            return Some(Ok(bound));
        }
        return bound.bindings.pop()?.1.err().map(Err);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[derive(Debug, PartialEq)]
    enum Failure {
        NoDevice,
        InUse,
        Denied,
    }

    impl BindFailure for Failure {
        fn is_no_device(&self) -> bool {
            *self == Self::NoDevice
        }

        fn is_port_in_use(&self) -> bool {
            *self == Self::InUse
        }
    }

    /// Verbs picks the lowest port that it does not hold; `sockets` says how TCP answers.
    fn run(
        port: u16,
        sockets: impl Fn(u16) -> Result<(), Failure>,
    ) -> (Result<u16, Failure>, usize) {
        let held = Rc::new(());
        let result = bind_all(&Transport::ALL, port, |transport, port| match transport {
            Transport::Verbs => {
                let port = if port == 0 { Rc::strong_count(&held) as u16 } else { port };
                Ok((Some(held.clone()), port))
            }
            Transport::Sockets => sockets(port).map(|()| (None, port)),
        })
        .unwrap();
        let still_held = Rc::strong_count(&held) - 1;
        (result.map(|bound| bound.port), still_held)
    }

    #[test]
    fn a_clash_on_a_picked_port_starts_over_with_another() {
        assert_eq!(
            run(0, |port| if port < 40 { Err(Failure::InUse) } else { Ok(()) }),
            (Ok(40), 1)
        );
    }

    #[test]
    fn endless_clashes_give_up_and_hold_nothing() {
        assert_eq!(run(0, |_| Err(Failure::InUse)), (Err(Failure::InUse), 0));
    }

    #[test]
    fn any_other_failure_undoes_the_whole() {
        assert_eq!(run(7, |_| Err(Failure::InUse)), (Err(Failure::InUse), 0));
        assert_eq!(run(0, |_| Err(Failure::Denied)), (Err(Failure::Denied), 0));
    }

    #[test]
    fn a_transport_without_a_device_is_skipped_unless_it_is_the_only_one() {
        assert_eq!(run(7, |_| Err(Failure::NoDevice)), (Ok(7), 1));
        let alone = bind_all::<(), _>(&[Transport::Verbs], 7, |_, _| Err(Failure::NoDevice));
        assert_eq!(alone.unwrap().unwrap_err(), Failure::NoDevice);
    }
}
