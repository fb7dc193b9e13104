/* The MPI calls that the comparison makes, behind one interface for every MPI's ABI. Errors abort. */

#include <mpi.h>

void shim_start(int *rank, int *size) {
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, size);
}

void shim_stop(void) { MPI_Finalize(); }

/* With no input it works in place. */
void shim_all_reduce(const float *input, float *output, int count) {
    MPI_Allreduce(input ? input : MPI_IN_PLACE, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void shim_broadcast(float *data, int count) { MPI_Bcast(data, count, MPI_FLOAT, 0, MPI_COMM_WORLD); }

/* The root gives no output, and keeps its share where it is. */
void shim_scatter(const float *input, float *output, int count) {
    MPI_Scatter(input, count, MPI_FLOAT, output ? output : MPI_IN_PLACE, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
}

void shim_all_gather(const float *input, float *output, int count) {
    MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
}
