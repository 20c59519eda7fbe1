//! `sqlx::migrate!` embeds the migrations, but cannot tell cargo that one was added.

fn main() {
    println!("cargo::rerun-if-changed=migrations");
}
