//! The codec against real frames, bad input, and the numbers in the headers.

mod captures;
mod cm;
mod frames;
mod packets;
mod text;
