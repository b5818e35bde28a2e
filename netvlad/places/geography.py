"""Coordinates in which straight-line distance is right anywhere on Earth. All float64."""

import numpy as np

EQUATOR_RADIUS = 6_378_137.0  # WGS 84
ECCENTRICITY_SQUARED = 6.69437999014e-3


def earth_centred(geographic: np.ndarray) -> np.ndarray:
    """Latitude and longitude (n, 2) to metres (n, 3). Up to 10 km, a chord is the arc to a millimetre."""
    latitude, longitude = np.radians(geographic).T
    normal = EQUATOR_RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    ring, height = normal * np.cos(latitude), normal * (1 - ECCENTRICITY_SQUARED) * np.sin(latitude)
    return np.column_stack([ring * np.cos(longitude), ring * np.sin(longitude), height])


def tangent_plane(geographic: np.ndarray) -> np.ndarray:
    """Metres east and north (n, 2) of the middle point."""
    points = earth_centred(geographic)
    middle = int(np.linalg.norm(points - np.median(points, axis=0), axis=1).argmin())
    latitude, longitude = np.radians(geographic[middle])
    east = [-np.sin(longitude), np.cos(longitude), 0]
    north = [-np.sin(latitude) * np.cos(longitude), -np.sin(latitude) * np.sin(longitude), np.cos(latitude)]
    return (points - points[middle]) @ np.array([east, north]).T


def from_utm(east_north: np.ndarray, zones: np.ndarray) -> np.ndarray:
    """Latitude and longitude (n, 2). Zone numbers are negative south of the equator."""
    from pyproj import Proj

    geographic = np.empty_like(east_north)
    for zone in np.unique(zones):
        projection = Proj(proj="utm", zone=abs(zone), south=bool(zone < 0), ellps="WGS84")
        east, north = east_north[zones == zone].T
        geographic[zones == zone] = np.column_stack(projection(east, north, inverse=True)[::-1])
    return geographic


def on_the_ground(xy: np.ndarray) -> np.ndarray:
    return np.column_stack([xy, np.zeros(len(xy))]).astype(np.float64)
