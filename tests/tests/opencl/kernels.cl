kernel void add(global const uint *a, global const uint *b, global uint *sum) {
    size_t i = get_global_id(0);
    sum[i] = a[i] + b[i];
}

kernel void increase(global uint *values, uint by) {
    values[get_global_id(0)] += by;
}

kernel void address_of(global const uchar *bytes, global ulong *address) {
    *address = (ulong)bytes;
}

kernel void poke(global uint *values, long index) {
    values[index] = 1;
}

kernel void spin_while_zero(global volatile const uint *word) {
    while (*word == 0) {
    }
}

// Each work-group reverses its work-items' numbers.
kernel void reverse(global uint *numbers, local uint *tile) {
    uint own = get_local_id(1) * get_local_size(0) + get_local_id(0);
    uint count = get_local_size(0) * get_local_size(1);
    uint first = (get_group_id(2) * get_num_groups(0) + get_group_id(0)) * count;
    tile[own] = first + own;
    barrier(CLK_LOCAL_MEM_FENCE);
    numbers[first + own] = tile[count - 1 - own];
}
