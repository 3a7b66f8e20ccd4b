#pragma once

// The MPI engine. MPI is used for the rendezvous and as a `Carrier`, and TCP for all else.
//
// The ranks duplicate MPI_COMM_WORLD, and rank 0 broadcasts a token and its address, from which
// they form the usual TCP mesh. Small frames and heartbeats go over TCP, which therefore detects a
// dead peer. Large payloads go by MPI_Isend and MPI_Irecv, which the event loop polls. Transfers
// and collectives are all non-blocking, so that waits have deadlines and Ctrl-C works.

#include <functional>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Joins the ranks of MPI_COMM_WORLD. A build without MPI links absent.cpp instead, whose version
/// throws an error that says how to install MPI.
Endpoint connect_mpi(Duration timeout, const std::function<void()>& poll);

}  // namespace thinwire
