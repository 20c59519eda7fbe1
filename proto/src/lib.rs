//! weft's gRPC API, generated from the files in `weft/v1`, which are its reference.

/// The package `weft.v1`. Its messages serialise with serde to protobuf's JSON form.
#[allow(clippy::all, reason = "generated code")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/weft.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/weft.v1.serde.rs"));
}

/// The encoded descriptors of the package and its imports, comments included.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The domain of every `google.rpc.ErrorInfo` that weftd sends.
pub const ERROR_DOMAIN: &str = "weft";
