#![no_main]

weft_fuzz::target!(RESOURCES);
